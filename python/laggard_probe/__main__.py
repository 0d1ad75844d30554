"""Answers `laggard probe`: one line of JSON in, one out. `analyzer/src/probe/python.rs` is the other end."""

import json
import os
import sys

from .worker import describe_error


def main() -> None:
    # Libraries print to standard output, which must not get between the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        from .host import Host
    except Exception as error:
        print(json.dumps({"failed": f"{sys.executable} cannot load PyTorch: {describe_error(error)}"}), file=answers)
        return
    host = Host()
    for line in sys.stdin:
        ((command, arguments),) = json.loads(line).items()
        print(json.dumps(getattr(host, command)(**arguments)), file=answers)


main()
