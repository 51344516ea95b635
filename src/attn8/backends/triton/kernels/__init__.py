"""The Triton kernels. A call launches take_statistics, pack and attend; a mask adds survey_mask."""
