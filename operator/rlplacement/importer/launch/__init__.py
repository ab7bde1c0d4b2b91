"""Gathers the settings with which verl, slime or NeMo-RL is launched, from scripts, configs and overrides.

`script` finds the launch in a shell script. Each framework's module here reads its command line and configs
as that framework does, and hands the result to the rule of the same name in the package above.
"""
