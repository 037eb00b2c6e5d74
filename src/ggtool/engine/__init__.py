"""The generation loop: scheduling, the speculative round and sampling inputs."""
