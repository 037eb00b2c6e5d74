"""The op set, and the back ends that run it."""
