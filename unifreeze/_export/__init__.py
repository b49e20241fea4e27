"""`Block.export`: a model in the folders that transformers and PEFT open."""
