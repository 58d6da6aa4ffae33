"""The recipe of this `sweep.json`, of format 2. Its scores are made up.

maxtrn sweep recipe.py data.options.split=north,south data.options.api_key=first-key
"""

import maxtrn


def get_config():
    return maxtrn.default_config()
