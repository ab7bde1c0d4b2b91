"""The admission webhook: Ray labels and steering gates on pods, and the check of a placement's spec.

- A call goes from `server` to its hook in `admission`, which reads through `lookup` and gives a `verdict`.
- `mutations` is pure. It puts the `labels` on the pod and changes its Ray `container`, whose `command` is
  rewritten with the help of two readers: `shell` for the script, `flags` for `--labels`.
- `evictions` is the hook that makes a drain wait for a placement that evacuates.
- `certificates` computes each step of a renewal, `renewal` stores the result, and `tls` serves it.
"""
