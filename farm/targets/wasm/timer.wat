;; The timing loop of the wasm runner. A call from Python costs more than a short kernel.
;; The words in capitals are filled in for each kernel.
(module
  (import "kernel" "entry" (func $kernel (param TYPES) (result RESULTS)))
  (import "wasi_snapshot_preview1" "clock_time_get" (func $clock (param i32 i64 i32) (result i32)))
  (memory (export "memory") 1)

  (func $now_ns (result i64)
    (drop (call $clock (i32.const 1) (i64.const 1) (i32.const 0))) ;; the monotonic clock, to address 0
    (i64.load (i32.const 0)))

  ;; Nanoseconds for so many calls back to back.
  (func (export "time_batch") (param $calls i32) (param TYPES) (result i64)
    (local $start i64)
    (local.set $start (call $now_ns))
    (loop $again
      (block $called
        (call $kernel ARGUMENTS)
        (br $called)) ;; which drops any result
      (br_if $again (local.tee $calls (i32.sub (local.get $calls) (i32.const 1)))))
    (i64.sub (call $now_ns) (local.get $start))))
