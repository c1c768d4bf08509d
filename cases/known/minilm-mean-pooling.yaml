model: sentence-transformers/all-MiniLM-L6-v2
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: pooled-output
    message: "first (CLS) token's vector"
    reason: BertModel always takes the CLS vector, and never reads 1_Pooling/config.json.
