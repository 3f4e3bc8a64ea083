"""The kernel, the bundler that makes it, and the service that runs it."""
