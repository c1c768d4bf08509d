"""Ask again, more narrowly: from "it differs" to the operation, the proof and a small reproduction."""
