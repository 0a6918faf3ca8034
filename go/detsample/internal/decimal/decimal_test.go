// SPDX-License-Identifier: Apache-2.0

package decimal

import (
	"fmt"
	"math/big"
	"math/rand"
	"os"
	"strings"
	"testing"
)

func power(exponent int) *big.Rat {
	if exponent < 0 {
		return new(big.Rat).Inv(power(-exponent))
	}
	return new(big.Rat).SetInt(bigPow10(exponent))
}

func (a Decimal) rat() *big.Rat {
	r := new(big.Rat).SetUint64(a.coefficient)
	if a.negative {
		r.Neg(r)
	}
	return r.Mul(r, power(int(a.exponent)))
}

func roundToInteger(r *big.Rat) *big.Int {
	whole, rest := new(big.Int).DivMod(r.Num(), r.Denom(), new(big.Int))
	if side := rest.Lsh(rest, 1).Cmp(r.Denom()); side > 0 || side == 0 && whole.Bit(0) == 1 {
		whole.Add(whole, big.NewInt(1))
	}
	return whole
}

// roundExactly is the definition of rounding, on exact fractions.
func roundExactly(r *big.Rat) *big.Rat {
	size := new(big.Rat).Abs(r)
	exponent := len(size.Num().String()) - len(size.Denom().String()) - precision
	if size.Cmp(power(exponent+precision)) >= 0 {
		exponent++
	}
	rounded := new(big.Rat).SetInt(roundToInteger(new(big.Rat).Quo(r, power(exponent))))
	return rounded.Mul(rounded, power(exponent))
}

// randomText favours runs of 0 and 9 and a final 5, which make ties and carries.
func randomText(r *rand.Rand, maxDigits int) string {
	alphabet := []string{"0123456789", "0", "9", "05", "0009", "49"}[r.Intn(6)]
	digits := []byte{"112459"[r.Intn(6)]}
	for n := r.Intn(maxDigits); n > 0; n-- {
		digits = append(digits, alphabet[r.Intn(len(alphabet))])
	}
	if r.Intn(3) == 0 {
		digits[len(digits)-1] = "159"[r.Intn(3)]
	}
	return fmt.Sprintf("%s%se%d", "-"[:r.Intn(2)], digits, r.Intn(14)-len(digits)-7)
}

func mustParse(t *testing.T, text string) (Operand, *big.Rat) {
	operand, ok := Parse(text)
	exact, _ := new(big.Rat).SetString(text)
	if !ok {
		t.Fatalf("%s does not parse", text)
	}
	return operand, exact
}

func TestOperationsRoundTheExactResult(t *testing.T) {
	r := rand.New(rand.NewSource(1))
	one, _ := Parse("1")
	for i := 0; i < 9000; i++ {
		digits := []int{3, 11, 27}[i%3]
		first, second := randomText(r, digits), randomText(r, digits)
		x, exactX := mustParse(t, first)
		y, exactY := mustParse(t, second)
		a, b := x.Div(one), y.Div(one)
		check := func(name string, got Decimal, exact *big.Rat) {
			if want := roundExactly(exact); got.rat().Cmp(want) != 0 {
				t.Fatalf("%s of %s and %s: got %+v, want %v", name, first, second, got, want)
			}
		}
		check("Operand.Div", x.Div(y), new(big.Rat).Quo(exactX, exactY))
		check("Operand.Mul", x.Mul(b), new(big.Rat).Mul(exactX, b.rat()))
		check("Add", a.Add(b), new(big.Rat).Add(a.rat(), b.rat()))
		check("Sub", a.Sub(b), new(big.Rat).Sub(a.rat(), b.rat()))
		check("Div", a.Div(b), new(big.Rat).Quo(a.rat(), b.rat()))
		if a.Less(b) != (a.rat().Cmp(b.rat()) < 0) {
			t.Fatalf("Less of %s and %s", first, second)
		}
		for _, c := range []Decimal{a, b} {
			if !c.negative && x.AtMost(c) != (exactX.Cmp(c.rat()) <= 0) {
				t.Fatalf("AtMost of %s and %+v", first, c)
			}
		}
	}
}

func TestQuantizeRoundsTwice(t *testing.T) {
	scale := big.NewRat(65536, 1)
	for halves := uint64(1); halves < 2*65536; halves += 62 {
		tie := round(halves, 0, false, false).Div(round(2*65536, 0, false, false))
		for _, coefficient := range []uint64{tie.coefficient - 1, tie.coefficient, tie.coefficient + 1} {
			a := Decimal{coefficient, tie.exponent, false}
			want := roundToInteger(roundExactly(new(big.Rat).Mul(a.rat(), scale)))
			if got := a.Quantize(65536); got != want.Int64() {
				t.Fatalf("%+v: got %d, want %d", a, got, want)
			}
		}
	}
}

func TestExpAgreesWithItsSlowPath(t *testing.T) {
	r := rand.New(rand.NewSource(1))
	for i := 0; i < 5000; i++ {
		exponent := minExpExponent + r.Intn(maxExpExponent-minExpExponent+1)
		a := Decimal{uint64(1e9 + r.Int63n(9e9)), int32(exponent), true}
		if got, want := a.Exp(), a.slowExp(); got != want {
			t.Fatalf("%+v: got %+v, want %+v", a, got, want)
		}
	}
}

// These are the arguments whose exp is nearest to a tie.
func TestExpOfTheHardestArguments(t *testing.T) {
	data, err := os.ReadFile("../../../../tests/v1/sample/hard_exp_arguments.txt")
	if err != nil {
		t.Fatal(err)
	}
	one, _ := Parse("1")
	for _, line := range strings.Split(strings.TrimSpace(string(data)), "\n") {
		if !strings.HasPrefix(line, "#") {
			x, _ := mustParse(t, strings.Fields(line)[0])
			if a := x.Div(one); a.Exp() != a.slowExp() {
				t.Errorf("%s: got %+v, want %+v", line, a.Exp(), a.slowExp())
			}
		}
	}
}
