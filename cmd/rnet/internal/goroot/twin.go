package goroot

import (
	"go/ast"
	"go/build/constraint"
	"go/token"
	"go/types"
)

// addTwin copies package net, without cgo, since rnet looks up no names beneath it.
// The twin's netFD points to its poll.FD, which so can be that of a real netFD.
func addTwin(root string, changed files) error {
	twin, err := loadStd(root, "net", false)
	if err != nil {
		return err
	}
	for _, f := range twin.files {
		for _, group := range f.Comments {
			for _, comment := range group.List {
				if constraint.IsGoBuild(comment.Text) {
					f.replace(comment.Pos(), comment.End(), "//go:build linux")
				}
			}
		}
		pointToDescriptor(f)
	}
	// Package os gives this its body, under the real net's name.
	f, fn, err := twin.function("newUnixFile(fd int, name string) *os.File")
	if err != nil {
		return err
	}
	f.replace(fn.Pos(), fn.End(), "")

	if err := twin.addField("netFD", "lender lender"); err != nil {
		return err
	}
	if err := twin.addField("TCPListener", "lendersAccept func() (*TCPConn, error)"); err != nil {
		return err
	}
	err = twin.divert(
		diversion{"(fd *netFD) Close() error", "fd.lender != nil", "fd.lender.Close()"},
		diversion{"(ln *TCPListener) accept() (*TCPConn, error)", "ln.lendersAccept != nil", "ln.lendersAccept()"},
	)
	changed["src/"+twinPath+"/rnet_linux.go"] = injection("twin")
	for _, f := range twin.files {
		changed["src/"+twinPath+"/"+f.name] = f.edited()
	}
	return err
}

func pointToDescriptor(f *sourceFile) {
	for node := range ast.Preorder(f.File) {
		switch node := node.(type) {
		case *ast.Field:
			if len(node.Names) == 1 && node.Names[0].Name == "pfd" {
				f.insert(node.Type.Pos(), "*")
			}
		case *ast.KeyValueExpr:
			if types.ExprString(node.Key) == "pfd" {
				f.insert(node.Value.Pos(), "&")
			}
		case *ast.UnaryExpr:
			if node.Op == token.AND && isDescriptor(node.X) {
				f.replace(node.OpPos, node.OpPos+1, "")
			}
		}
	}
}
