"""The other side of each row. These run as processes of their own, most of them in the peers' environment."""
