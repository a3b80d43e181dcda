"""The socket between a gateway and a replica. Every request and every token crosses it, and none crosses Ray."""
