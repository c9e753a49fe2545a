from collections.abc import Callable

class Backend:
    name: str
    def __getattr__(self, kernel: str) -> Callable[..., None]: ...
    @staticmethod
    def at(address: int) -> Backend: ...

cpu_backends: list[Backend]
cuda_backend: Backend | None
built_for: str
source_hash: str

# Only in a build with a cuda_backend.
def cuda_load_error(device: int) -> str | None: ...
def cuda_versions() -> tuple[int, int]: ...
