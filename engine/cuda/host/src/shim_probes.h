// Kernels that misuse an instruction on request, with which tests show that the stand-in notices.

// Copies 16 bytes to shared memory, and gives the first value there before and after the wait.
KERNEL(probe_copy, 32, float* seen; const float* from; i64 to, waits;) {
  if (threadIdx.x) return;
  shared[a.to] = 0.0f;
  copy16_async(shared + a.to, a.from, 1);
  a.seen[0] = shared[a.to];
  if (a.waits) wait_for_copies();
  a.seen[1] = shared[a.to];
}

// Loads matrices whose rows are `pitch` values apart.
KERNEL(probe_matrices, 32, i64 pitch;) {
  unsigned matrices[4];
  load_matrices(matrices, (const bf16*)shared + LANE * a.pitch);
}
