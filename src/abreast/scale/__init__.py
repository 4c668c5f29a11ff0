"""`abreast scale`: runs a job at several worker counts, and says where its time goes."""
