package text

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFormats(t *testing.T) {
	assert.Equal(t, `a\n\x1b"é'\u202e`, Printable("a\n\x1b\"é'\u202e"))
	assert.Equal(t, "1 Gbit/s", Rate(999.7e6, "bit"))
	assert.Equal(t, "12.3µs", Duration(12345))
}
