// Package programs pins the third-party programs that package unedited builds, and
// holds their clients. Nothing here imports rnet. The module is not in go.work, so
// that its many dependencies burden no other.
package programs

// This keeps what grpc-go's own tests need in go.mod.
import _ "google.golang.org/grpc/test"
