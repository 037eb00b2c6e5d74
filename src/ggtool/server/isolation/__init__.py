"""Work whose cost a request decides runs in worker processes, where it can be slow or fail alone."""
