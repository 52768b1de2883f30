"""How two separate jobs find each other and become one session."""
