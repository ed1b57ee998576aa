"""Process groups, devices, collectives and stop signals of a launch with one or more ranks."""
