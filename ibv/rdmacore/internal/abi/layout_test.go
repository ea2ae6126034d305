//go:build rdmaheaders

package abi

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

var mirrors = []reflect.Type{
	reflect.TypeFor[Device](), reflect.TypeFor[Context](), reflect.TypeFor[DeviceAttr](),
	reflect.TypeFor[PortAttr](), reflect.TypeFor[AsyncEvent](), reflect.TypeFor[MR](),
	reflect.TypeFor[CompChannel](), reflect.TypeFor[WC](), reflect.TypeFor[SGE](),
	reflect.TypeFor[SendWR](), reflect.TypeFor[RecvWR](), reflect.TypeFor[SRQAttr](),
	reflect.TypeFor[SRQInitAttr](), reflect.TypeFor[QP](), reflect.TypeFor[QPInitAttr](),
	reflect.TypeFor[AHAttr](), reflect.TypeFor[QPAttr](), reflect.TypeFor[EventChannel](),
	reflect.TypeFor[Sockaddr](), reflect.TypeFor[ID](), reflect.TypeFor[ConnParam](),
	reflect.TypeFor[ECE](), reflect.TypeFor[CMEvent](), reflect.TypeFor[CommandHeader](), reflect.TypeFor[CreateIDRequest](),
	reflect.TypeFor[CreateIDResponse](), reflect.TypeFor[BindRequest](), reflect.TypeFor[QueryRequest](),
	reflect.TypeFor[QueryAddrResponse](),
}

// statuses are passed from C to the contract unchanged.
var statuses = map[string]ibv.Status{
	"SUCCESS": ibv.StatusSuccess, "LOC_LEN_ERR": ibv.StatusLocalLength,
	"LOC_QP_OP_ERR": ibv.StatusLocalQPOperation, "LOC_PROT_ERR": ibv.StatusLocalProtection,
	"WR_FLUSH_ERR": ibv.StatusFlushed, "BAD_RESP_ERR": ibv.StatusBadResponse,
	"LOC_ACCESS_ERR": ibv.StatusLocalAccess, "REM_INV_REQ_ERR": ibv.StatusRemoteInvalidRequest,
	"REM_ACCESS_ERR": ibv.StatusRemoteAccess, "REM_OP_ERR": ibv.StatusRemoteOperation,
	"RETRY_EXC_ERR": ibv.StatusRetryExceeded, "RNR_RETRY_EXC_ERR": ibv.StatusRNRRetryExceeded,
	"REM_ABORT_ERR": ibv.StatusRemoteAborted, "FATAL_ERR": ibv.StatusFatal,
	"RESP_TIMEOUT_ERR": ibv.StatusResponseTimeout, "GENERAL_ERR": ibv.StatusGeneral,
}

func TestMirrorsMatchHeaders(t *testing.T) {
	claims, structs := declarations(t)
	require.Len(t, mirrors, structs, "every struct must be listed in mirrors")
	for _, mirror := range mirrors {
		claims = append(claims, layout(mirror)...)
	}
	for name, status := range statuses {
		claims = append(claims, fmt.Sprintf("IBV_WC_%s == %d", name, status))
	}
	out, err := compile(t, claims)
	require.NoError(t, err, out)
	t.Logf("%d claims hold", len(claims))
}

func TestFalseClaimIsCaught(t *testing.T) {
	out, err := compile(t, []string{"sizeof(struct ibv_sge) == 17"})
	require.Error(t, err)
	require.Contains(t, out, "sizeof(struct ibv_sge) == 17")
}

// layout states a mirror's size and fields as C expressions. Where a tag names
// several members of a union, the first has the field's size.
func layout(mirror reflect.Type) []string {
	name, prefix := strings.CutSuffix(mirror.Field(0).Tag.Get("c"), ",prefix")
	relation := "=="
	if prefix {
		relation = ">="
	}
	claims := []string{fmt.Sprintf("sizeof(struct %s) %s %d", name, relation, mirror.Size())}
	for field := range mirror.Fields() {
		if field.Name == "_" || field.Tag == "" {
			continue
		}
		members := strings.Split(field.Tag.Get("c"), ",")
		claims = append(claims, fmt.Sprintf("sizeof(((struct %s *)0)->%s) == %d", name, members[0], field.Type.Size()))
		for _, member := range members {
			claims = append(claims, fmt.Sprintf("offsetof(struct %s, %s) == %d", name, member, field.Offset))
		}
	}
	return claims
}

// declarations states the package's constants in C, and counts its structs.
func declarations(t *testing.T) (claims []string, structs int) {
	names, err := filepath.Glob("*.go")
	require.NoError(t, err)
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.StructType:
				structs++
			case *ast.ValueSpec:
				claims = append(claims, fmt.Sprintf("%s == (%s)", node.Names[0], types.ExprString(node.Values[0])))
			}
		}
	}
	require.NotEmpty(t, claims)
	return claims, structs
}

// compile builds a cgo program that asserts the claims. A test file cannot
// import "C" itself.
func compile(t *testing.T, claims []string) (string, error) {
	var source, restore strings.Builder
	source.WriteString("package main\n\n/*\n#include <stddef.h>\n#include <rdma/rdma_cma.h>\n")
	// The kernel's header declares some of the library's constants again.
	for name := range strings.FieldsSeq(`PS_IPOIB PS_IB PS_TCP PS_UDP OPTION_ID OPTION_IB OPTION_IB_PATH
		OPTION_ID_TOS OPTION_ID_REUSEADDR OPTION_ID_AFONLY OPTION_ID_ACK_TIMEOUT
		MC_JOIN_FLAG_FULLMEMBER MC_JOIN_FLAG_SENDONLY_FULLMEMBER MC_JOIN_FLAG_RESERVED`) {
		fmt.Fprintf(&source, "#define RDMA_%s KERNEL_%[1]s\n", name)
		fmt.Fprintf(&restore, "#undef RDMA_%s\n", name)
	}
	source.WriteString("#include <rdma/rdma_user_cm.h>\n" + restore.String())
	for _, claim := range claims {
		fmt.Fprintf(&source, "_Static_assert(%s, %q);\n", claim, claim)
	}
	source.WriteString("*/\nimport \"C\"\n\nfunc main() {}\n")
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(source.String()), 0o600))
	build := exec.CommandContext(t.Context(), "go", "build", "-o", os.DevNull, "main.go")
	build.Dir, build.Env = dir, append(os.Environ(), "CGO_ENABLED=1", "GOWORK=off")
	out, err := build.CombinedOutput()
	return string(out), err
}
