"""A libcuda that only tells its version, and that it has a GPU of 8.7 and one of 11.0."""

import subprocess

from tests.emulator.build import CXX

SOURCE = """
extern "C" {
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capabilities[2][2] = {{8, 7}, {11, 0}};
  return attribute == 75 || attribute == 76 ? *value = capabilities[device][attribute - 75], 0 : 1;
}
}"""


def build(folder, version):
    library = folder / "libcuda.so.1"
    command = [CXX, "-shared", "-fPIC", f"-DVERSION={version}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return library
