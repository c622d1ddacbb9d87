"""The child process: prepares the model, runs llama.cpp's server, and prints its address.

It ends when its standard input closes, so it cannot outlive its parent, however that dies.
"""

import os
import signal
import sys
import threading

SLOTS = 4
CONTEXT = 8_192


def main(model: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's, which has turns to end first.
    threading.Thread(target=_exit_with_parent).start()
    try:
        import xllamacpp

        from turnward.runtime.local.fetch import gguf_path

        params = xllamacpp.CommonParams()
        params.model.path = str(gguf_path(model))
        params.hostnames = ["127.0.0.1"]
        params.port = 0
        params.ui = False
        params.api_keys = [os.environ["LLAMA_API_KEY"]]
        params.n_parallel = SLOTS
        params.n_ctx = CONTEXT
        params.kv_unified = True
        params.cache_ram_mib = 0
        params.verbosity = 0
        params.endpoint_slots = True
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = min(cores, max(4, cores // 2))
        params.cpuparams.n_threads = threads
        params.cpuparams_batch.n_threads = threads
        server = xllamacpp.Server(params)
        print(server.listening_address, flush=True)
    except ImportError as error:
        print(f"{error.name} is missing: install turnward with its `local` extra", flush=True)
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
    threading.Event().wait()


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
