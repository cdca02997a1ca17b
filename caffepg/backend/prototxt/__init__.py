"""Reads, checks and edits prototxt files as protobuf messages."""
