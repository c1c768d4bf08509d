"""The reference for embedding, classification, reward and scoring models. docs/pooling.md explains the rules."""
