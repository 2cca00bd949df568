"""Datasets of chats and text."""
