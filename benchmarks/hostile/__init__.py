"""What hostile requests cost a server and its other clients."""
