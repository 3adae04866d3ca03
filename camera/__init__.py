"""Cameras and video: sources, recording, and the pipeline that turns frames into events.

Start at `pipeline.py`. A model that adds facts about a tracked object goes in `recognisers`.
"""
