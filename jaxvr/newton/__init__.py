"""Second-order machinery on flat vectors: the default method's steps, and the certificate."""
