//go:build linux && !nordma && gc && !go1.28 && !race && !msan && !asan && !nodirectcall

#include "go_asm.h"
#include "textflag.h"

// slot is where each thread keeps its goroutine, counted from its thread pointer.
GLOBL slot<>(SB), NOPTR, $8

// The runtime's load_g leaves that offset in R27.
TEXT ·current(SB), NOSPLIT, $0-8
	MOVD ZR, ret+0(FP)
	MOVD ZR, R27
	BL   runtime·load_g(SB)
	MOVD R27, R1
	MRS  TPIDR_EL0, R0
	MOVD (R0)(R1), R0
	CMP  R0, g
	BNE  unknown
	MOVD R1, slot<>(SB)
	MOVD R0, ret+0(FP)

unknown:
	RET

// C preserves g and R19 to R21.
TEXT ·enter(SB), NOSPLIT|NOFRAME, $0-12
	MOVD  s+0(FP), R3
	MOVBU Site_direct(R3), R0
	CBZ   R0, plain
	LDP   Site_Args(R3), (R0, R1)
	MOVD  (Site_Args+16)(R3), R2
	MOVD  Site_fn(R3), R3

	MOVD RSP, R19
	MOVD LR, R20
	STP  (R19, R20), goroutine_sp(g)
	MOVD ZR, goroutine_lr(g)

	MRS  TPIDR_EL0, R21
	MOVD slot<>(SB), R4
	ADD  R4, R21
	MOVD goroutine_thread(g), R4
	MOVD thread_system(R4), R4
	MOVD goroutine_sp(R4), R5
	SUB  $16, R5               // Go keeps a frame pointer below a frame
	MOVD R4, (R21)
	MOVD R5, RSP
	BL   (R3)
	MOVD R19, RSP
	MOVD g, (R21)

	MOVD R20, LR
	MOVW R0, ret+8(FP)
	RET

plain:
	JMP ·enterPlainly(SB)
