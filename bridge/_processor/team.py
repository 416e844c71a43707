"""The process's helper threads, as IR. They never run Python, and sleep after a short time without work.

A job is cut into pieces. Each member starts on its own share of them, which therefore stays in its cache, and
then takes what is left of the others'. The caller is member 0, and waits only for pieces that are begun, so
helpers may come late or never.
"""

import ctypes
import os
import sys

from llvmlite import binding

LEAST_SHARED_CYCLES = 12_000  # of a job; a shorter one loses more in moving its data between cores
_LEAST_WAKING_CYCLES = 200_000  # of a call's jobs so far; waking a helper costs the caller some microseconds
_PIECE_CYCLES, _MOST_PIECES = 40_000, 32  # of one member's share
_MOST_MEMBERS = 32
_SPINS = 4096  # about 0.1 ms
_SPINS_BETWEEN_YIELDS = 256
_SPINS_FOR_PYTHON = 2048
_NAP_MICROSECONDS, _NAP_CYCLES = 40, 200_000
# A helper that kept the caller waiting so long was preempted. It stays away ten times as long as that took.
_STALL_NAPS, _REST_MICROSECONDS_PER_NAP, _LONGEST_REST_MICROSECONDS = 8, 1000, 200_000

_LINE = 128  # processors fetch cache lines in pairs
# The pool has a line for each group of words that change together, and then one for each member. That holds
# how many of its pieces are `left`, whether it is `asleep`, and the lock that is its `bell`.
_GROUPS = "callers", "busy hired never", "task arguments units members each rest", "pending", "first_member"
_POOL_BYTES = (len(_GROUPS) + _MOST_MEMBERS) * _LINE
_AT = {
    word: f"getelementptr (i8, ptr @pool, i64 {i * _LINE + 8 * j})"
    for i, group in enumerate(_GROUPS)
    for j, word in enumerate(group.split())
}
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_PAUSE = "x86.sse2.pause()" if binding.get_process_triple().startswith("x86") else "aarch64.isb(i32 15)"

# `%team` belongs to one call: the address of `share`, the most threads, and the cycles of its jobs so far.
SOURCE = f"""
@pool = global [{_POOL_BYTES} x i8] zeroinitializer, align {_LINE}
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare i32 @{_YIELD}()

define internal ptr @member(i64 %index) {{
  %offset = mul i64 %index, {_LINE}
  %address = getelementptr i8, ptr {_AT["first_member"]}, i64 %offset
  ret ptr %address
}}

define internal ptr @held_lock() {{
  %lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 0, i32 0)
  ret ptr %lock
}}

define internal void @sleep(i64 %microseconds) {{
  %never = load ptr, ptr {_AT["never"]}
  call i32 @PyThread_acquire_lock_timed(ptr %never, i64 %microseconds, i32 0)
  ret void
}}

; The job's words may be read only with a piece in hand, since the job cannot end before that piece does.
define internal void @work(i64 %me) {{
start:
  br label %visit
visit:
  %visited = phi i64 [0, %start], [%visited, %run], [%more, %leave]
  %members = load atomic i64, ptr {_AT["members"]} monotonic, align 8
  %highest = call i64 @llvm.umax.i64(i64 %me, i64 %visited)
  %goes_on = icmp ult i64 %highest, %members
  br i1 %goes_on, label %look, label %done
look:
  %unwrapped = add i64 %me, %visited
  %share = urem i64 %unwrapped, %members
  %left = call ptr @member(i64 %share)
  %seen = load atomic i64, ptr %left monotonic, align 8
  %has_any = icmp sgt i64 %seen, 0
  br i1 %has_any, label %take, label %leave
take:
  %mine = atomicrmw sub ptr %left, i64 1 seq_cst
  %is_taken = icmp sgt i64 %mine, 0
  br i1 %is_taken, label %run, label %leave
run:
  %task = load ptr, ptr {_AT["task"]}
  %arguments = load ptr, ptr {_AT["arguments"]}
  %each = load i64, ptr {_AT["each"]}
  %shares = load atomic i64, ptr {_AT["members"]} monotonic, align 8
  %pieces = mul i64 %shares, %each
  %units = load i64, ptr {_AT["units"]}
  %earlier = mul i64 %share, %each
  %later = add i64 %earlier, %each
  %piece = sub i64 %later, %mine
  %from = mul i64 %piece, %units
  %to = add i64 %from, %units
  %first = udiv i64 %from, %pieces
  %end = udiv i64 %to, %pieces
  call void %task(ptr %arguments, i64 %first, i64 %end, ptr null)
  atomicrmw sub ptr {_AT["pending"]}, i64 1 seq_cst
  br label %visit
leave:
  %more = add i64 %visited, 1
  br label %visit
done:
  ret void
}}

define internal void @serve(ptr %index) {{
start:
  %me = ptrtoint ptr %index to i64
  %left = call ptr @member(i64 %me)
  %asleep = getelementptr i64, ptr %left, i64 1
  %bell_at = getelementptr i64, ptr %left, i64 2
  %bell = load ptr, ptr %bell_at
  br label %look
look:
  %spins = phi i64 [1, %start], [1, %help], [1, %doze], [1, %retire], [%more, %spin], [%more, %give_way]
  %rest = load atomic i64, ptr {_AT["rest"]} monotonic, align 8
  %is_unwanted = icmp ne i64 %rest, 0
  br i1 %is_unwanted, label %retire, label %wanted
retire:
  call void @sleep(i64 %rest)
  store atomic i64 0, ptr {_AT["rest"]} monotonic, align 8
  br label %look
wanted:
  %seen = load atomic i64, ptr %left acquire, align 8
  %has_any = icmp sgt i64 %seen, 0
  br i1 %has_any, label %help, label %idle
help:
  call void @work(i64 %me)
  br label %look
idle:
  %more = add i64 %spins, 1
  %is_tired = icmp ugt i64 %spins, {_SPINS}
  br i1 %is_tired, label %doze, label %spin
spin:
  call void @llvm.{_PAUSE}
  %phase = urem i64 %spins, {_SPINS_BETWEEN_YIELDS}
  %yields = icmp eq i64 %phase, 0
  br i1 %yields, label %give_way, label %look
give_way:
  call i32 @{_YIELD}()
  br label %look
doze:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 @PyThread_acquire_lock_timed(ptr %bell, i64 -1, i32 0)
  br label %look
}}

; A thread that cannot be started is one more that never comes.
define internal void @hire(i64 %index) {{
start:
  %lock = call i32 @PyGILState_Ensure()
  %is_first = icmp eq i64 %index, 1
  br i1 %is_first, label %prepare, label %launch
prepare:
  %never = call ptr @held_lock()
  store ptr %never, ptr {_AT["never"]}
  br label %launch
launch:
  %left = call ptr @member(i64 %index)
  %bell_at = getelementptr i64, ptr %left, i64 2
  %bell = call ptr @held_lock()
  store ptr %bell, ptr %bell_at
  %argument = inttoptr i64 %index to ptr
  call i64 @PyThread_start_new_thread(ptr @serve, ptr %argument)
  store i64 %index, ptr {_AT["hired"]}
  call void @PyGILState_Release(i32 %lock)
  ret void
}}

define internal void @wake(i64 %index) {{
start:
  %hired = load i64, ptr {_AT["hired"]}
  %is_new = icmp ugt i64 %index, %hired
  br i1 %is_new, label %new, label %old
new:
  call void @hire(i64 %index)
  ret void
old:
  %left = call ptr @member(i64 %index)
  %asleep = getelementptr i64, ptr %left, i64 1
  %state = load atomic i64, ptr %asleep acquire, align 8
  %is_asleep = icmp ne i64 %state, 0
  br i1 %is_asleep, label %ring, label %done
ring:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  %bell_at = getelementptr i64, ptr %left, i64 2
  %bell = load ptr, ptr %bell_at
  call void @PyThread_release_lock(ptr %bell)
  br label %done
done:
  ret void
}}

; A nap frees this core for a helper that lost its own.
define internal void @await(i64 %piece_cycles) {{
start:
  br label %look
look:
  %tries = phi i64 [0, %start], [%more, %spin], [%more, %nap]
  %more = add i64 %tries, 1
  %naps = sub i64 %tries, {_SPINS}
  %pending = load atomic i64, ptr {_AT["pending"]} acquire, align 8
  %is_over = icmp eq i64 %pending, 0
  br i1 %is_over, label %judge, label %wait
wait:
  %is_early = icmp slt i64 %naps, 0
  br i1 %is_early, label %spin, label %nap
spin:
  call void @llvm.{_PAUSE}
  br label %look
nap:
  call void @sleep(i64 {_NAP_MICROSECONDS})
  br label %look
judge:
  %usual = udiv i64 %piece_cycles, {_NAP_CYCLES}
  %excess = sub i64 %naps, %usual
  %has_stalled = icmp sgt i64 %excess, {_STALL_NAPS}
  br i1 %has_stalled, label %dismiss, label %done
dismiss:
  %earned = mul i64 %excess, {_REST_MICROSECONDS_PER_NAP}
  %rest = call i64 @llvm.umin.i64(i64 %earned, i64 {_LONGEST_REST_MICROSECONDS})
  store atomic i64 %rest, ptr {_AT["rest"]} monotonic, align 8
  br label %done
done:
  ret void
}}

; Runs `task(arguments, first, end, team)` over all the units. Other calls count against the most threads.
define internal void @share(ptr %team, ptr %task, ptr %arguments, i64 %units, i64 %cycles) {{
start:
  %threads_at = getelementptr i64, ptr %team, i64 1
  %threads = load i64, ptr %threads_at
  %callers = load atomic i64, ptr {_AT["callers"]} monotonic, align 8
  %others = sub i64 %callers, 1
  %taken = call i64 @llvm.smax.i64(i64 %others, i64 0)
  %free = sub i64 %threads, %taken
  %paying = udiv i64 %cycles, {LEAST_SHARED_CYCLES // 2}
  %useful = call i64 @llvm.smin.i64(i64 %paying, i64 %units)
  %allowed = call i64 @llvm.smin.i64(i64 %free, i64 {_MOST_MEMBERS})
  %members = call i64 @llvm.smin.i64(i64 %useful, i64 %allowed)
  %pays = icmp sgt i64 %members, 1
  br i1 %pays, label %claim, label %alone
claim:
  %was_busy = atomicrmw xchg ptr {_AT["busy"]}, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %post, label %alone
alone:
  call void %task(ptr %arguments, i64 0, i64 %units, ptr %team)
  ret void
post:
  %long_enough = udiv i64 %cycles, {_PIECE_CYCLES}
  %wanted = call i64 @llvm.umin.i64(i64 %long_enough, i64 %units)
  %evenly = udiv i64 %wanted, %members
  %some = call i64 @llvm.umax.i64(i64 %evenly, i64 1)
  %each = call i64 @llvm.umin.i64(i64 %some, i64 {_MOST_PIECES})
  %pieces = mul i64 %members, %each
  store ptr %task, ptr {_AT["task"]}
  store ptr %arguments, ptr {_AT["arguments"]}
  store i64 %units, ptr {_AT["units"]}
  store i64 %each, ptr {_AT["each"]}
  store atomic i64 %members, ptr {_AT["members"]} monotonic, align 8
  store atomic i64 %pieces, ptr {_AT["pending"]} monotonic, align 8
  %so_far_at = getelementptr i64, ptr %team, i64 2
  %before = load i64, ptr %so_far_at
  %so_far = add i64 %before, %cycles
  store i64 %so_far, ptr %so_far_at
  %is_long = icmp ugt i64 %so_far, {_LEAST_WAKING_CYCLES}
  br label %deal
deal:
  %index = phi i64 [0, %post], [%next, %dealt]
  %left = call ptr @member(i64 %index)
  store atomic i64 %each, ptr %left release, align 8
  %is_helper = icmp ne i64 %index, 0
  %wakes = and i1 %is_helper, %is_long
  br i1 %wakes, label %rouse, label %dealt
rouse:
  call void @wake(i64 %index)
  br label %dealt
dealt:
  %next = add i64 %index, 1
  %more = icmp ult i64 %next, %members
  br i1 %more, label %deal, label %lead
lead:
  call void @work(i64 0)
  %piece_cycles = udiv i64 %cycles, %pieces
  call void @await(i64 %piece_cycles)
  store atomic i64 0, ptr {_AT["busy"]} release, align 8
  ret void
}}

; Sleeping on the interpreter's lock takes longer than a stream's call. So a call that ends while another
; stream is between two of its calls spins first, though not for long: that stream may never come back.
@in_python = internal global i64 0, align {_LINE}
define internal void @wait_for_python() {{
start:
  br label %look
look:
  %tries = phi i64 [0, %start], [%more, %spin]
  %more = add i64 %tries, 1
  %was = atomicrmw xchg ptr @in_python, i64 1 acquire
  %is_taken = icmp ne i64 %was, 0
  %is_early = icmp ult i64 %tries, {_SPINS_FOR_PYTHON}
  %waits = and i1 %is_taken, %is_early
  br i1 %waits, label %spin, label %done
spin:
  call void @llvm.{_PAUSE}
  br label %look
done:
  ret void
}}

; A call does not count while it is in Python, where it may make another.
define internal i32 @pausing_host(ptr %step, i32 %number) {{
  atomicrmw sub ptr {_AT["callers"]}, i64 1 monotonic
  %status = call i32 @host(ptr %step, i32 %number)
  atomicrmw add ptr {_AT["callers"]}, i64 1 monotonic
  ret i32 %status
}}

define internal i32 @with_team(ptr %model, ptr %table, ptr %step, i64 %threads) {{
  %team = alloca [3 x i64]
  %named = insertvalue {{ptr, i64, i64}} {{ptr @share, i64 0, i64 0}}, i64 %threads, 1
  store {{ptr, i64, i64}} %named, ptr %team
  %is_alone = icmp eq i64 %threads, 1
  %given = select i1 %is_alone, ptr null, ptr %team
  atomicrmw add ptr {_AT["callers"]}, i64 1 monotonic
  %status = call i32 %model(ptr %table, ptr @pausing_host, ptr %step, ptr %given)
  atomicrmw sub ptr {_AT["callers"]}, i64 1 monotonic
  ret i32 %status
}}
"""


def forget_at_fork(pool: int) -> None:
    """A child has none of its parent's threads, and hires its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, _POOL_BYTES))
