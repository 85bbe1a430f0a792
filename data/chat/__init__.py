"""Conversations: the shapes in which rows hold them, and the templates that render them."""
