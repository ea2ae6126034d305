#include "textflag.h"

TEXT ·stampBeforeUnlock(SB), NOSPLIT, $0-24
	MOVQ s+0(FP), AX
	MOVQ stamp+8(FP), BX
	MOVQ BX, (AX)

	// Go's assembler has no PREFETCHW.
	MOVQ later+16(FP), AX
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08             // PREFETCHW (AX)
	BYTE $0x0f; BYTE $0x0d; BYTE $0x48; BYTE $0x40 // PREFETCHW 64(AX)
	RET
