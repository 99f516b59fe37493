"""How bytes move: the nodes behind a tensor, and the engine that reads them in pieces."""
