//go:build linux && !nordma && gc && !go1.28 && !race && !msan && !asan && !nodirectcall

#include "go_asm.h"
#include "textflag.h"

TEXT ·current(SB), NOSPLIT, $0-8
	MOVQ TLS, CX
	MOVQ 0(CX)(TLS*1), AX
	MOVQ AX, ret+0(FP)
	RET

// C preserves R12 to R14.
TEXT ·enter(SB), NOSPLIT|NOFRAME, $0-12
	MOVQ s+0(FP), AX
	CMPB Site_direct(AX), $0
	JEQ  plain
	MOVQ Site_Args(AX), DI
	MOVQ (Site_Args+8)(AX), SI
	MOVQ (Site_Args+16)(AX), DX

	MOVQ TLS, R13
	MOVQ 0(R13)(TLS*1), R14
	MOVQ SP, R12
	MOVQ (R12), BX
	MOVQ BX, goroutine_pc(R14)
	LEAQ 8(R12), BX
	MOVQ BX, goroutine_sp(R14)

	MOVQ goroutine_thread(R14), BX
	MOVQ thread_system(BX), BX
	MOVQ goroutine_sp(BX), CX
	ANDQ $~15, CX
	MOVQ Site_fn(AX), AX
	MOVQ BX, 0(R13)(TLS*1)
	MOVQ CX, SP
	CALL AX
	MOVQ R12, SP
	MOVQ R14, 0(R13)(TLS*1)

	MOVL AX, ret+8(FP)
	RET

plain:
	JMP ·enterPlainly(SB)
