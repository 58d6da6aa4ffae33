"""Model families, one a file, and the abstract form that training works on."""
