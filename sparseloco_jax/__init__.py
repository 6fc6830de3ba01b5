"""SparseLoCo for JAX: train language models over slow links."""
