"""The low-level runtime: compilation, vectors, threads, random streams and communication."""
