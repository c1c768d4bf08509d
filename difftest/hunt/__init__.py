"""`difftest hunt`: sweep the architectures that an engine shares with transformers, and keep a ledger of its bugs."""
