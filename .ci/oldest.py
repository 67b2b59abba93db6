"""Print pip constraints that pin each run-time dependency to its declared floor."""

import configparser
import re

config = configparser.ConfigParser()
config.read("setup.cfg")
extras = config["options.extras_require"]
declared = config["options"]["install_requires"] + extras["plot"] + extras["dask"]
for name, floor in re.findall(r"^([\w-]+)(?:\[.*\])?>=(\S+)$", declared, re.MULTILINE):
    print(f"{name}=={floor}")
