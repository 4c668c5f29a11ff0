"""Complete training programs that use only abreast's public names, written to be copied."""
