"""Decode many image files in worker processes, so that a decoder that aborts does not end the run."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from data import DataError, DecodedImage, decode_image, is_dicom


def decode_images(paths: Sequence[str], side: int, worker_count: int) -> Iterator[DecodedImage | str]:
    """Yield the image or the error message of each file, in order.

    Worker processes take the files round-robin. A damaged file can make a DICOM decoder abort its process;
    that file is then reported, and a new worker continues from the next. Running out of memory raises MemoryError.
    """
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":  # each worker then spends seconds and 300 MB on imports
        worker_count = min(worker_count, 4, 1 + len(paths) // 250)
    elif not worker_count and any(os.path.isfile(p) and os.access(p, os.R_OK) and is_dicom(p) for p in paths):
        worker_count = 1  # a fork costs little, and isolates a decoder that aborts
    if not worker_count:
        yield from (_try_read_image(path, side) for path in paths)
        return

    def start_worker(first_index: int) -> tuple[multiprocessing.Process, Connection]:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = (paths[first_index::worker_count], side, receiver, sender)
        worker = multiprocessing.Process(target=_run_decode_worker, args=arguments, daemon=True)
        worker.start()
        sender.close()
        return worker, receiver

    pool = [start_worker(i) for i in range(min(worker_count, len(paths)))]
    try:
        for i, path in enumerate(paths):
            worker, receiver = pool[i % worker_count]
            try:
                result = receiver.recv()
            except (EOFError, OSError):  # the worker has died, before or during its message
                result = _describe_worker_exit(worker, path)
                pool[i % worker_count] = start_worker(i + worker_count)
            if isinstance(result, MemoryError):
                raise result
            yield result
    finally:
        for worker, _ in pool:
            worker.kill()
            worker.join()


def _describe_worker_exit(worker: multiprocessing.Process, path: str) -> str | MemoryError:
    worker.join()
    if hasattr(signal, "SIGKILL") and worker.exitcode == -signal.SIGKILL:  # what the kernel's OOM killer sends
        return MemoryError(f"out of memory while decoding {path}: its worker was killed")
    return f"{path}: damaged; its decoder crashed"


def _run_decode_worker(paths: Sequence[str], side: int, receiver: Connection, sender: Connection) -> None:
    receiver.close()  # so that `send` fails, and the worker exits, if the parent is killed
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # C decoders write warnings even for valid files
    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            for path in paths:
                sender.send(_try_read_image(path, side))
        except MemoryError as error:
            sender.send(error)


def _try_read_image(path: str, side: int) -> DecodedImage | str:
    try:
        return decode_image(path, side)
    except DataError as error:
        return str(error)
