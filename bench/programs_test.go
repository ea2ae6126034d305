//go:build linux && programs

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRedisThroughProxies(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(strings.Fields("-work proxy-redis-100k,proxy-redis-single -net tcp,auto,shm -rounds 1 -time 5ms"), &out))
	assert.NotContains(t, out.String(), "not run")
	assert.Regexp(t, `(?m)^  shm +\d`, out.String())
	assert.Contains(t, out.String(), "auto: connections: ")
}
