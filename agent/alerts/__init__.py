"""Evaluates rules against events and health problems, and creates one alert for each visit or problem."""
