"""Print difftest's requirements, less those that an engine's Docker image has. See docs/docker.md.

An image may hold another NCCL or cuDNN than its torch asks for. pip would undo that if it were asked for torch, even
one that is installed. This module runs before the requirements are installed, so it needs only the standard library.
"""

import re
from importlib import metadata

_IN_EVERY_IMAGE = re.compile(r"(torch|torchvision|transformers)(?![\w.-])")

if __name__ == "__main__":
    for requirement in metadata.requires("llm-difftest") or ():
        if not _IN_EVERY_IMAGE.match(requirement) and "extra ==" not in requirement:
            print(requirement)
