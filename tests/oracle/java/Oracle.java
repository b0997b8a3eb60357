import java.math.BigDecimal;
import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Timestamp;
import java.time.Instant;
import java.time.LocalDate;
import java.util.*;
import java.util.function.Function;
import java.util.stream.Collectors;

/** Reads a file of questions, one a line as jvm.py writes them, and writes a line of integers for each. */
public abstract class Oracle {
    /** A question is its name and arguments. A tuple arrives as an Object[], and a column as a List. */
    abstract List<?> answer(String name, List<?> args) throws Exception;

    public static void main(String[] args) throws Exception {
        ((Oracle) Class.forName(args[0]).getConstructor().newInstance()).run(args[1], args[2]);
    }

    public void run(String questions, String answers) throws Exception {
        List<String> lines = new ArrayList<>();
        for (String line : Files.readAllLines(Path.of(questions))) {
            List<?> question = (List<?>) read(Arrays.asList(line.split(" ")).iterator());
            lines.add(answer((String) question.get(0), question.subList(1, question.size())).toString());
        }
        Files.write(Path.of(answers), lines);
    }

    static List<Object> each(Object column, Function<Object, Object> function) {
        return ((List<?>) column).stream().map(function).collect(Collectors.toList());
    }

    static int integer(Object value) {
        return ((Number) value).intValue();
    }

    private static Object read(Iterator<String> tokens) {
        String[] token = tokens.next().split(":", 2);
        String text = token[1];
        return switch (token[0]) {
            case "null" -> null;
            case "bool" -> Boolean.valueOf(text);
            case "int8" -> Byte.valueOf(text);
            case "int16", "uint8" -> Short.valueOf(text);
            case "int32", "uint16" -> Integer.valueOf(text);
            case "int64", "uint32" -> Long.valueOf(text);
            case "float" -> Float.valueOf(Float.intBitsToFloat(Integer.parseInt(text)));
            case "double" -> Double.valueOf(Double.longBitsToDouble(Long.parseLong(text)));
            case "decimal", "uint64" -> new BigDecimal(text);
            case "string" -> new String(HexFormat.of().parseHex(text), StandardCharsets.UTF_8);
            case "bytes" -> HexFormat.of().parseHex(text);
            case "uuid" -> UUID.fromString(text);
            case "date" -> LocalDate.ofEpochDay(Long.parseLong(text));
            case "instant" -> instant(text);
            case "timestamp" -> Timestamp.from(instant(text));
            case "list" -> items(tokens, text);
            case "tuple" -> items(tokens, text).toArray();
            default -> throw new IllegalArgumentException(token[0]);
        };
    }

    private static Instant instant(String nanos) {
        BigInteger[] parts = new BigInteger(nanos).divideAndRemainder(BigInteger.TEN.pow(9));
        return Instant.ofEpochSecond(parts[0].longValue(), parts[1].longValue());
    }

    private static List<Object> items(Iterator<String> tokens, String count) {
        List<Object> items = new ArrayList<>();
        for (int left = Integer.parseInt(count); left > 0; left--) items.add(read(tokens));
        return items;
    }
}
