"""What the scripts share that compile for an accelerator without having one."""
