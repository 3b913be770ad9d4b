"""One background thread whose event loop runs every stub server and proxy, so that blocking tests can use them."""

import asyncio
import threading
from abc import ABC, abstractmethod
from functools import cache


class BackgroundServer(ABC):
    """A context manager that runs an asyncio server on the background thread."""

    @abstractmethod
    async def start_server(self): ...

    @abstractmethod
    async def stop_server(self): ...

    def __enter__(self):
        run_on_server_thread(self.start_server())
        return self

    def __exit__(self, *_):
        run_on_server_thread(self.stop_server())


def run_on_server_thread(coroutine):
    """Run `coroutine` on the background thread and block until it returns its result."""
    return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop()).result()


@cache
def _get_event_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stub-servers", daemon=True).start()
    return loop
