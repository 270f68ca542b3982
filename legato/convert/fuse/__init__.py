"""`--fuse`: fewer and larger nodes. A fusion is a function under `@fusion`, in any file here."""
