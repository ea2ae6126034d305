package rnet

import "embed"

// source is what rnet go puts beneath package net. Only a file of this folder can
// embed it all. The command reaches it by name, and the linker leaves it out of
// every other program.
//
//go:embed go.mod go.sum ibv rsock internal/anchor internal/beacon internal/beneath internal/engine internal/leaf internal/negotiate
var source embed.FS //nolint:unused // see above
