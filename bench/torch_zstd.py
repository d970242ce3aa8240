"""Saves a safetensors file as a compressed DCP. Usage: torch_zstd.py FILE FOLDER"""

import sys

import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint._extension import ZStandard

if __name__ == "__main__":
    writer = dcp.FileSystemWriter(sys.argv[2], sync_files=False, _extensions=[ZStandard()])
    dcp.save(load_file(sys.argv[1]), storage_writer=writer, no_dist=True)
