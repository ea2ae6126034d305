package stats

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSumsLeaveOutNoCounter(t *testing.T) {
	var part, sum, want Counters
	for i := range reflect.TypeFor[Counters]().NumField() {
		reflect.ValueOf(&part).Elem().Field(i).SetUint(uint64(i + 1))
		reflect.ValueOf(&want).Elem().Field(i).SetUint(uint64(2 * (i + 1)))
	}
	sum.Add(part)
	sum.Add(part)
	assert.Equal(t, want, sum)
}
