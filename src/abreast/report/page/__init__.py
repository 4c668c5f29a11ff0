"""What any of abreast's pages is made of: the shell and the charts. It knows nothing of runs."""
