"""Making a model ready for llama.cpp: its names, its metadata and the type of each tensor."""
